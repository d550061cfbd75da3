# This image has never been built: see docs/deployment.md.
FROM python:3.14-slim AS build
RUN python -m venv /opt/expost
WORKDIR /source
COPY pyproject.toml requirements.txt README.md LICENSE ./
COPY expost expost
RUN /opt/expost/bin/pip install --no-cache-dir --constraint requirements.txt '.[postgres,tracing]'

FROM python:3.14-slim
RUN useradd --uid 10001 --create-home expost && install -d -o expost /data
COPY --from=build /opt/expost /opt/expost
ENV PATH=/opt/expost/bin:$PATH
USER 10001
# A SQLite log and any spill files go here.
WORKDIR /data
EXPOSE 8080
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/health')"]
ENTRYPOINT ["expost"]
