# The image of both manifests. In a clone: docker build --file jobs/kuberay/Dockerfile --tag redraft:0.1.0 .
FROM rayproject/ray:2.61.0-py311-gpu
COPY --chown=ray . /home/ray/redraft
RUN pip install --no-cache-dir "ray[default]==2.61.0" torch==2.13.0 transformers==5.27.1 "/home/ray/redraft[s3]"
WORKDIR /home/ray/redraft
