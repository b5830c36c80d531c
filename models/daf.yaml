# Domain Adaptive Faster R-CNN (Chen et al. 2018).
detector: {type: faster_rcnn}
terms: [pixel, instance, consistency]
pixel: {weight: 1.0, reversal: 0.1, reads: backbone}
instance: {weight: 1.0, reversal: 0.1}
consistency: {weight: 0.1}
presets:
  small:
    instance: {reversal: 0.02}  # docs/models.md has the measurement
