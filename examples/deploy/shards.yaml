# Shards on Kubernetes, each with a stable name and a volume. The image needs gradpool, and the token
# comes from: kubectl create secret generic gradpool --from-literal=token=$(gradpool token)
#
# Workers take ["gradpool-0.gradpool:5000", "gradpool-1.gradpool:5000"], and a connect_timeout longer
# than a pod's restart. A volume needs room for ten checkpoints and three rounds of pushes. Never
# change `replicas` under a model: each shard records how many there are.
apiVersion: v1
kind: Service
metadata: {name: gradpool}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # so that a shard's name resolves while it starts
  selector: {app: gradpool}
  ports: [{port: 5000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: gradpool}
spec:
  serviceName: gradpool
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: gradpool}}
  template:
    metadata: {labels: {app: gradpool}}
    spec:
      terminationGracePeriodSeconds: 300
      securityContext: {fsGroup: 1000}  # so that an image without root can write the volume
      containers:
        - name: server
          image: your-image
          command: [gradpool, serve, "--bind=0.0.0.0:5000", --workers=8,
                    --checkpoint=/data/shard.safetensors]
          env:
            - name: GRADPOOL_TOKEN
              valueFrom: {secretKeyRef: {name: gradpool, key: token}}
          readinessProbe: {tcpSocket: {port: 5000}}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
