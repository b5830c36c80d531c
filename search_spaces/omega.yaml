# The weights of SGFF and SAFE in the total loss (CSDA, Eq. 14), around the paper's 1.0 and 0.2.
model: csda_fcos
sweep:
  sgff.omega_1: [0.1, 0.5, 1.0, 2.0]
  safe.omega_2: [0.05, 0.2, 0.5, 1.0]
