# Source images at the target's object scale and in its colours.
detector: {type: fcos}
terms: [rescale, restyle, strong, average]
presets:
  small: {steps: 1200}
