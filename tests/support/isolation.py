"""Keeps tests and benchmarks from reaching a cloud, whatever the shell has set."""

import os

_VENDORS = ("AWS_", "GOOGLE_", "GCLOUD_", "OPENAI_", "AZURE_", "ANTHROPIC_", "VAULT_", "SANNING_")
_NOWHERE = "http://127.0.0.1:9"


def isolate(environ):
    for name in list(environ):
        if name.startswith(_VENDORS):
            del environ[name]
    environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=_NOWHERE,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_GCE_CHECK="true",
        STORAGE_EMULATOR_HOST=_NOWHERE,
        DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA="true",
        LANGSMITH_TRACING="false",
        LANGCHAIN_TRACING_V2="false",
        OPENAI_AGENTS_DISABLE_TRACING="true",
        PYDANTIC_AI_NO_BANNER="1",
        PYDANTIC_AI_NO_VERSION_CHECK="1",
        SANNING_BASE_URL=_NOWHERE,
    )
