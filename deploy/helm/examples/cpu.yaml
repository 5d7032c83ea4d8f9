# A small model without a GPU, to try Baton out. It needs the image of `make image TARGETS="router cpu"`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu

router:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
workers:
  startupSeconds: 600
  shmSize: 64Mi
  extraArgs: [--kv-tokens=16384]
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 3Gi}
decode:
  replicas: 2
