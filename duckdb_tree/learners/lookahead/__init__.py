"""`algorithm := 'lookahead'`: a search for the small tree with the least training loss.

grower.py runs three stages, whose only access to the training rows is rows.py:

1. planner.py draws a sample (sample.py) and a pool of conditions (conditions.py), and searches (search.py) for a
   plan, a tree of those conditions, on the sample's bitmaps (bitmaps.py).
2. refinement.py adjusts the plan's conditions on all rows.
3. planned_splitter.py makes the tree grower follow the plan.
"""
