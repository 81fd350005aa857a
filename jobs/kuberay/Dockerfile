# The image of both manifests. In a clone: docker build --file jobs/kuberay/Dockerfile --tag redraft:0.1.0 .
FROM rayproject/ray:2.61.0-py311-gpu

# Triton compiles against Python's headers, so a base image that can't must fail here. Ray's CPU image has no gcc.
RUN echo '#include <Python.h>' | gcc -fsyntax-only -x c $(python3-config --includes) -

# Only what .dockerignore lists.
COPY --chown=ray . /home/ray/redraft
WORKDIR /home/ray/redraft

# The image's boto3 and s3fs's aiobotocore each pin botocore, so one command installs both. aiobotocore stands first,
# so that pip fits boto3 to it.
RUN pip install --no-cache-dir "ray[default]==2.61.0" torch==2.13.0 transformers==5.27.1 aiobotocore boto3 ".[s3,fp8]"

# Compiles the decode loop's kernels, so that no node has to. They serve only the processor that they were compiled
# for, so the build and the nodes both go by one that any x86 server of the last ten years can stand in for.
ENV NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=+avx2,+fma
RUN python -P -m pipeline.engine.rehearsal

# With usage statistics off, Ray still sends one report, so that goes nowhere.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
