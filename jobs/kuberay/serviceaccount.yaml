# The pods of both manifests run as this account. KubeRay gives it the autoscaler's rights, but doesn't create it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: redraft
  # Give it access to your bucket. On EKS:
  # annotations:
  #   eks.amazonaws.com/role-arn: arn:aws:iam::ACCOUNT:role/ROLE
