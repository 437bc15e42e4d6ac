# The ranks of an elastic job on Kubernetes, beside shards.yaml with one replica.
#
# A Deployment replaces a lost pod at once, where a Job would double its delay with each, up to ten
# minutes. It never ends by itself: a finished rank sleeps until you delete it, and train.py should
# exit if its final output exists, in case a pod starts later.
apiVersion: apps/v1
kind: Deployment
metadata: {name: train}
spec:
  replicas: 8  # may be changed while it runs
  selector: {matchLabels: {app: train}}
  template:
    metadata: {labels: {app: train}}
    spec:
      terminationGracePeriodSeconds: 1
      tolerations:  # or the pods of a dead node are replaced only after five minutes
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
      containers:
        - name: rank
          image: your-image
          command: [sh, -c, "python train.py && sleep infinity"]
          env:
            - {name: GRADPOOL_SERVER, value: "gradpool-0.gradpool:5000"}
            - name: GRADPOOL_TOKEN
              valueFrom: {secretKeyRef: {name: gradpool, key: token}}
