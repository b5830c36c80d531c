# The fair baseline: the general augmentation, average and schedule of the stronger methods.
# Trained on the target's labels, it is the fair oracle.
detector: {type: fcos}
terms: [strong, average]
presets:
  small: {steps: 1200}
