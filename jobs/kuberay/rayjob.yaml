# One run on a cluster of its own, whose GPU workers scale from zero. The service account gives access to the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: redraft-run
spec:
  entrypoint: redraft run jobs/s3.yaml --address auto
  shutdownAfterJobFinishes: true
  backoffLimit: 2 # a new cluster goes on from the stored shards
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: redraft
          containers:
            - name: head
              image: redraft:0.1.0
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: redraft
            containers:
              - name: worker
                image: redraft:0.1.0
                resources:
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
