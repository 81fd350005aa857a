# One run on a cluster of its own, whose GPU workers scale from zero. Apply serviceaccount.yaml first.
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
    authOptions: {mode: token} # Ray won't start without a token, and only this makes KubeRay supply one
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"} # on a GPU node, the image would see GPUs that it wasn't given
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
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: redraft:0.1.0
                resources:
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
