# source_only_dense, with source images at the target's object scale and in its colours.
detector: {type: dense}
terms: [rescale, restyle, strong, average]
restyle: {least_shift: 1.5}
strong: {jitter: 0.2, greyscale: 0.1, blur: 0, erasing: 0}
presets:
  small: {steps: 1200}
