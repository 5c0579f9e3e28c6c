# CivilComments-WPDS (Zhai et al., 2023) with WILDS's recipe. The grid is the paper's table.
# Get the data with `ocljax data fetch civilcomments`, or set data.path.
data: {source: civilcomments}
protocol: {name: pds, alpha: 0.005, window: 5}
model: {name: distilbert, weights: distilbert/distilbert-base-uncased, max_tokens: 300}
initial:
  epochs: 5
  batch_size: 16
  optimizer: {name: adamw, lr: 1e-5, weight_decay: 0.01, clip: 1.0, schedule: linear}
method: ER-FIFO-1
optimizer: {name: adamw, lr: 1e-5, weight_decay: 0.01, clip: 1.0, schedule: linear}
batch_size: 16
seed: 0
grid:
  method:
    - FBO
    - i.i.d. offline
    - NBO-100
    - ER-FIFO-1
    - ER-FIFO-RW-100
    - MIR-10-4
    - MIR-100-4
    - MIR-10-10
    - MIR-100-10
    - MaxLoss-10-4
    - MaxLoss-100-4
    - MaxLoss-10-10
    - MaxLoss-100-10
    - GEM-PDS-10-4
    - GEM-PDS-30-4
    - GEM-PDS-10-10
    - L2Reg-10-1.0
    - L2Reg-100-100.0
    - EWC-10-1.0-4
    - EWC-10-10.0-4
    - EWC-10-100.0-4
    - EWC-100-1.0-4
    - EWC-100-10.0-4
    - ER-FIFO-PL-0-1
    - ER-FIFO-PL-1-1
    - ER-FIFO-RW-3
    - GEM-PDS-30-10
    - L2Reg-10-10.0
    - L2Reg-10-100.0
    - L2Reg-100-1.0
    - L2Reg-100-10.0
    - EWC-100-100.0-4
    - ER-FIFO-PL-3-1
    - ER-FIFO-PL-10-1
    - ER-FIFO-RW-PL-0-1
    - ER-FIFO-RW-PL-1-1
    - ER-FIFO-RW-PL-3-1
    - ER-FIFO-RW-PL-10-1
  seed: [0, 1, 2, 3, 4]
