# For an NVIDIA host with the NVIDIA Container Toolkit. Put this line in .env:
# COMPOSE_FILE=docker-compose.yml:docker-compose.gpu.yml

x-gpu: &gpu
  build:
    args:
      RUNTIME: gpu
  environment:
    TILESEEK_DEVICE: ${TILESEEK_DEVICE:-cuda}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  indexer:
    <<: *gpu
    image: tileseek-indexer:gpu
  server:
    <<: *gpu
    image: tileseek-server:gpu
