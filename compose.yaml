# This file has never been run: see docs/deployment.md.
services:
  vllm:
    image: vllm/vllm-openai:v0.36.0
    command: ["${MODEL:?set MODEL to the name of the generator}"]
    ipc: host
    volumes:
      - models:/root/.cache/huggingface
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: expost
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes:
      - database:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, expost]
      interval: 5s

  expost:
    build: .
    command: >-
      serve --scorer /scorer --policy /policies/policy.yaml
      --generator http://vllm:8000/v1 --host 0.0.0.0 --spill-directory /data
    environment:
      EXPOST_LOG: postgresql://expost:${POSTGRES_PASSWORD}@postgres/expost
      EXPOST_API_KEY: ${EXPOST_API_KEY:?set EXPOST_API_KEY}
      EXPOST_REVIEW_KEY: ${EXPOST_REVIEW_KEY:?set EXPOST_REVIEW_KEY}
      EXPOST_WEBHOOK_URL: ${EXPOST_WEBHOOK_URL:-}
      EXPOST_WEBHOOK_SECRET: ${EXPOST_WEBHOOK_SECRET:-}
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - ${SCORER_DIRECTORY:-./scorer}:/scorer:ro
      # A mount of the file alone would not follow a rename, which is how policies are replaced.
      - ${POLICY_DIRECTORY:-./configs}:/policies:ro
      - spill:/data
    depends_on:
      vllm: {condition: service_healthy}
      postgres: {condition: service_healthy}
    stop_grace_period: 160s
    restart: unless-stopped

volumes:
  models:
  database:
  spill:
