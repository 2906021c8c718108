#!/usr/bin/env bash
# Builds the image, registers a job's Flex Template, and launches it.
set -euo pipefail

if [ $# -lt 1 ] || [ ! -f "$(dirname "$0")/$1/metadata.json" ]; then
    cat >&2 <<'USAGE'
usage: PROJECT=... REGION=... BUCKET=... templates/launch.sh JOB [name=value ...]

The names are the job's flags, without the dashes. SKIP_BUILD=1 reuses the image.
USAGE
    exit 2
fi
cd "$(dirname "$0")/.."
job=$1
shift
: "${PROJECT:?}" "${REGION:?}" "${BUCKET:?}"
image=${IMAGE:-$REGION-docker.pkg.dev/$PROJECT/beam-jobs/beam-jobs:latest}
template=gs://$BUCKET/templates/$job.json

if [ -z "${SKIP_BUILD:-}" ]; then
    docker build --platform linux/amd64 --file templates/Dockerfile --tag "$image" .
    docker push "$image"
fi
gcloud dataflow flex-template build "$template" --project "$PROJECT" --image "$image" \
    --sdk-language PYTHON --metadata-file "templates/$job/metadata.json"

# Values may hold commas, so gcloud is told to split at another mark.
parameters="^|^command=$job|sdk_container_image=$image|sdk_location=container"
for parameter in "$@"; do
    parameters+="|$parameter"
done
gcloud dataflow flex-template run "${job//_/-}-$(date +%Y%m%d-%H%M%S)" --project "$PROJECT" \
    --region "$REGION" --template-file-gcs-location "$template" \
    --temp-location "gs://$BUCKET/temp" --staging-location "gs://$BUCKET/staging" \
    --parameters "$parameters"
