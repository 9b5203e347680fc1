self-hosted-runner:
  labels: [sm90, gfx1250]
