# FMoW-WPDS (Zhai et al., 2023) with WILDS's recipe. The grid is the paper's table.
# Get the data with `ocljax data fetch fmow`, or set data.path.
data: {source: fmow}
protocol: {name: pds, alpha: 0.5, window: 6}
model: {name: densenet121, weights: timm/densenet121.tv_in1k}
initial:
  epochs: 60
  batch_size: 32
  optimizer: {name: adam, lr: 1e-4, schedule: multistep}
method: ER-FIFO-2
optimizer: {name: adam, lr: 1e-4, schedule: multistep}
batch_size: 32
seed: 0
grid:
  method:
    - FBO
    - i.i.d. offline
    - NBO-5
    - ER-FIFO-2
    - ER-FIFO-RW-2
    - ER-FIFO-RW-5
    - ER-FIFO-RW-10
    - MIR-2-2
    - MIR-2-4
    - MIR-2-10
    - MaxLoss-2-2
    - MaxLoss-2-4
    - MaxLoss-2-10
    - GEM-PDS-2-2
    - GEM-PDS-2-4
    - GEM-PDS-2-10
    - L2Reg-2-0.1
    - L2Reg-2-1.0
    - L2Reg-2-10.0
    - EWC-2-0.1-4
    - EWC-2-1.0-4
    - EWC-2-10.0-4
    - ER-FIFO-PL-3-3
    - ER-FIFO-PL-5-3
    - ER-FIFO-PL-3-5
    - ER-FIFO-PL-5-5
    - ER-FIFO-FM-3-3
    - ER-FIFO-FM-5-3
    - ER-FIFO-FM-3-5
    - ER-FIFO-FM-5-5
    - ER-FIFO-RW-FM-3-3
    - ER-FIFO-RW-FM-5-3
    - ER-FIFO-RW-FM-3-5
    - ER-FIFO-RW-FM-5-5
    - ER-FIFO-RW-PL-3-3
    - ER-FIFO-RW-PL-5-3
    - ER-FIFO-RW-PL-3-5
    - ER-FIFO-RW-PL-5-5
  seed: [0, 1, 2, 3, 4]
