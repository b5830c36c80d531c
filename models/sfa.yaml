# Sequence Feature Alignment (Wang et al. 2021) on Deformable DETR.
detector: {type: detr}
terms: [sequence, layer_consistency]
sequence: {token_weight: 1.0, query_weight: 0.1, reversal: 1.0}
layer_consistency: {weight: 1.0}
