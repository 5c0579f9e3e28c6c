# CLOC, fast stream (Ghunaim et al., 2023): each method skips batches by its complexity.
# Get the data with `ocljax data fetch cloc`, or set data.path.
data: {source: cloc}
protocol: {name: realtime, complexity: published, memory: 40000}
model: {name: resnet50, weights: timm/resnet50.tv_in1k, augment: crop-flip}
method: {name: er}
optimizer: {name: sgd, lr: 0.005, momentum: 0.9, weight_decay: 1e-4}
batch_size: 128
seed: 0
runs:
  - {method.name: er}
  - {method.name: er-ace}
  - {method.name: lwf}
  - {method.name: rwalk}
  - {method.name: mir}
  - {method.name: polrs, optimizer.lr: 0.001}
  - {method.name: gss}
