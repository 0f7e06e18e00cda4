"""An Arrow Flight and Flight SQL server that exposes the SQL functions."""
