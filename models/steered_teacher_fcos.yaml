# steered_fcos with a mean teacher.
detector: {type: fcos}
terms: [rescale, restyle, strong, average, teacher]
presets:
  small: {steps: 1200}
