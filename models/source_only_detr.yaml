# Deformable DETR without adaptation. Trained on the target's labels, it is the oracle.
detector: {type: detr}
