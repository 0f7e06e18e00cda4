"""Model inspection: feature importance, rules, per-row explanations, and text and SVG export."""
