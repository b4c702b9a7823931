# One noderun job over four pods, as an indexed Job. This manifest has not been run on a cluster.
#
#   kubectl create secret generic trainer --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes-job.yaml
#
# Each pod's launcher takes its node rank from JOB_COMPLETION_INDEX, which Kubernetes sets.
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  # Headless, so that pod 0 has the name trainer-0.trainer as soon as it has an address.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # noderun restarts the ranks itself; a pod that gives up ends the Job.
  backoffLimit: 0
  template:
    spec:
      subdomain: trainer
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-image-with-noderun
          command: [noderun]
          args:
            - --nnodes=4
            - --nproc-per-node=2
            - --rendezvous=trainer-0.trainer:29400
            # A NetworkPolicy need open only these UDP ports between the pods.
            - --port-range=29400-29415
            - --max-restarts=3
            - fedavg
          env:
            - name: NODERUN_SECRET
              valueFrom:
                secretKeyRef:
                  name: trainer
                  key: secret
          resources:
            requests:
              cpu: "2"
              memory: 1Gi
