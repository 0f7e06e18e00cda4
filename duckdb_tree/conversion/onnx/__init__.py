"""Export of a model as ONNX. It needs the extra `onnx`.

`inputs.py` encodes the source columns, `features.py` derives features from them, `trees.py` finds the leaves, and
`outputs.py` turns those into predictions. `export.py` assembles the file.
"""
