# Poverty-WPDS (Zhai et al., 2023) with WILDS's recipe. The grid is the paper's table.
# Get the data with `ocljax data fetch poverty`, or set data.path.
data: {source: poverty}
protocol: {name: pds, alpha: 0.5, window: 5}
model: {name: resnet18, weights: null}
initial:
  epochs: 200
  batch_size: 64
  optimizer: {name: adam, lr: 1e-3, schedule: multistep}
method: ER-FIFO-50
optimizer: {name: adam, lr: 1e-3, schedule: multistep}
batch_size: 64
seed: 0
grid:
  method:
    - FBO
    - i.i.d. offline
    - NBO-100
    - ER-FIFO-50
    - ER-FIFO-RW-50
    - ER-FIFO-RW-100
    - ER-FIFO-RW-150
    - MIR-30-4
    - MIR-100-4
    - MIR-30-10
    - MIR-100-10
    - MaxLoss-30-4
    - MaxLoss-100-4
    - MaxLoss-30-10
    - MaxLoss-100-10
    - GEM-PDS-30-4
    - GEM-PDS-100-4
    - GEM-PDS-30-10
    - GEM-PDS-100-10
    - L2Reg-100-0.1
    - L2Reg-100-1.0
    - L2Reg-100-10.0
    - EWC-100-0.1
    - EWC-100-1.0
    - EWC-100-10.0
  seed: [0, 1, 2, 3, 4]
