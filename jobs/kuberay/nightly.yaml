# The nightly cache build. RayCronJob needs KubeRay 1.6 with its feature gate on. Builds that overlap do no harm.
# Apply serviceaccount.yaml first.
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
      authOptions: {mode: token} # Ray won't start without a token, and only this makes KubeRay supply one
      headGroupSpec:
        rayStartParams: {num-gpus: "0"}
        template:
          spec:
            serviceAccountName: redraft
            containers:
              - name: head
                image: redraft:0.1.0
                resources:
                  limits: {cpu: "8", memory: 32Gi}
