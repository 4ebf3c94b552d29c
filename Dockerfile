FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /src/
COPY src /src/src
RUN pip install --no-cache-dir /src && rm -r /src && useradd --create-home unmoor

USER unmoor
EXPOSE 8000 8001 8002
CMD ["unmoor", "start", "--repo", "/models", "--host", "0.0.0.0"]
