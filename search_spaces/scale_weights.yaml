# The weights of SGFF's small, medium and large discriminators (CSDA, Eq. 10).
# Each takes the paper's three values, which it gives them in this order: 0.01, 0.05, 0.1.
model: csda_fcos
sweep:
  sgff.lambda_s: [0.01, 0.05, 0.1]
  sgff.lambda_m: [0.01, 0.05, 0.1]
  sgff.lambda_l: [0.01, 0.05, 0.1]
