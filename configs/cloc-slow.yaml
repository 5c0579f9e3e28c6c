# CLOC, slow stream (Ghunaim et al., 2023): nothing is skipped. Each rival is followed by its ER++,
# which takes as many steps a batch as the rival costs.
# Get the data with `ocljax data fetch cloc`, or set data.path.
data: {source: cloc}
protocol: {name: realtime, complexity: 1, memory: 40000}
model: {name: resnet50, weights: timm/resnet50.tv_in1k, augment: crop-flip}
method: {name: er}
optimizer: {name: sgd, lr: 0.005, momentum: 0.9, weight_decay: 1e-4}
batch_size: 128
seed: 0
runs:
  - {method.name: er-ace}
  - {method.name: er, method.steps: 1}
  - {method.name: lwf}
  - {method.name: er, method.steps: 4/3}
  - {method.name: rwalk}
  - {method.name: er, method.steps: 2}
  - {method.name: mir}
  - {method.name: er, method.steps: 5/2}
  - {method.name: polrs, optimizer.lr: 0.001}
  - {method.name: er, method.steps: 3}
  - {method.name: gss}
  - {method.name: er, method.steps: 6}
