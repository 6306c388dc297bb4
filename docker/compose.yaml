# EINFOLD_TOKENS=owner:secret docker compose -f docker/compose.yaml --profile cpu up
name: einfold

x-server: &server
  environment:
    EINFOLD_TOKENS: ${EINFOLD_TOKENS:?set it to owner:secret,owner:secret}
  ports:
    - "${EINFOLD_PUBLISH:-127.0.0.1:8000}:8000"
  volumes:
    - data:/data
  init: true
  read_only: true
  tmpfs:
    - /tmp
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true
  restart: unless-stopped
  # Longer than shutdown_seconds, so that open requests finish and running jobs are put back.
  stop_grace_period: 40s

# The health check is in the images.
services:
  cpu:
    <<: *server
    profiles: [cpu]
    build:
      context: ..
      dockerfile: docker/cpu.Dockerfile
  cuda:
    <<: *server
    profiles: [cuda]
    build:
      context: ..
      dockerfile: docker/cuda.Dockerfile
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  data:
