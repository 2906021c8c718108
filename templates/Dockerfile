# One image is both the template's launcher and the workers. Build it in the repository's root.
FROM apache/beam_python3.11_sdk:2.78.0 AS beam
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base AS launcher

FROM python:3.11-slim
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

WORKDIR /template
COPY setup.py pyproject.toml requirements.txt package/
COPY beam_jobs package/beam_jobs
COPY transforms package/transforms
COPY trainshards package/trainshards
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && pip install --no-cache-dir --constraint package/requirements.txt "./package[gcp,aws]" \
    && apt-get purge --yes --auto-remove gcc libc6-dev && rm -r package /var/lib/apt/lists
COPY templates/main.py main.py

ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/main.py
ENTRYPOINT ["/opt/apache/beam/boot"]
