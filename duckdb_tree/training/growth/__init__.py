"""Tree induction: the grower, and the splitters that find and apply its splits."""
