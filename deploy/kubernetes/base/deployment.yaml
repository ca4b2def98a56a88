apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 2
  progressDeadlineSeconds: 3600  # the start timeout
  # One pod at a time, on the GPU that it gives back: a further pod might never be scheduled.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: llm-recover
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # A Service named vllm or llm-recover would otherwise set variables that those read.
      enableServiceLinks: false
      # The preStop pause, the drain timeout, and time for the driver to take the memory back.
      terminationGracePeriodSeconds: 200
      containers:
        - name: engine
          image: llm-recover
          args: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --port=8000]
          env:
            - {name: LLM_RECOVER_SHADOWS, value: "1"}
            - {name: LLM_RECOVER_DRAIN_TIMEOUT, value: "120"}
            - {name: LLM_RECOVER_WAIT_FOR_SHADOW, value: "1"}  # so that a rollout waits for it too
            - {name: LLM_RECOVER_DIR, value: /state/replica}
            - {name: HF_HOME, value: /cache/huggingface}
            # The pod does not start without this Secret. docs/deployment.md creates it.
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: llm-keys, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # (shadows + 1) x one engine's host memory, plus the shm volume. For each further
            # shadow add 16Gi here and 2Gi there. See docs/deployment.md.
            requests: {cpu: "4", memory: 38Gi}
            limits: {memory: 38Gi, nvidia.com/gpu: "1"}
          startupProbe:
            httpGet: {path: /recover/live, port: http}
            periodSeconds: 2
            failureThreshold: 1800  # with LLM_RECOVER=0 it is answered only once the engine is up
          # Never /health: it fails during a slow recovery, and a restart would lose the weights.
          livenessProbe:
            httpGet: {path: /recover/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop:  # until the Service has stopped sending requests here
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
            - {name: state, mountPath: /state}
      volumes:
        - name: shm  # (shadows + 2) x 2Gi
          emptyDir: {medium: Memory, sizeLimit: 6Gi}
        - name: cache
          emptyDir: {}
        - name: state  # the records of failures outlast a container here
          emptyDir: {}
