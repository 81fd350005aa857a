# The nightly cache build. RayCronJob needs KubeRay 1.6 with its feature gate on. Builds that overlap do no harm.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: redraft-nightly
spec:
  schedule: "30 2 * * *"
  jobTemplate:
    entrypoint: redraft cache build jobs/s3.yaml --from "s3://my-bucket/rewritten/*" --address auto
    shutdownAfterJobFinishes: true
    activeDeadlineSeconds: 7200
    rayClusterSpec:
      rayVersion: 2.61.0
      headGroupSpec:
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: redraft
            containers:
              - name: head
                image: redraft:0.1.0
                resources:
                  limits: {cpu: "8", memory: 32Gi}
