# A mean teacher in the manner of ALDI++ (Kay et al. 2025), on Faster R-CNN.
detector: {type: faster_rcnn}
terms: [strong, average, teacher]
presets:
  small: {steps: 1200}
