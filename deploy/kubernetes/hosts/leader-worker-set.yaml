apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: llm-hosts
spec:
  replicas: 2  # a shadow does not cover the loss of a host; another replica does
  startupPolicy: LeaderCreated  # the leader is not ready before its followers have joined
  leaderWorkerTemplate:
    size: 2  # hosts in a replica; times the GPUs of one, it is the product of the parallel sizes
    # A restarted container joins again. The default would drop the weights of every other host.
    restartPolicy: None
    leaderTemplate:
      metadata:
        labels: &labels
          app.kubernetes.io/name: llm-recover
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/port: "8000"
      spec:
        automountServiceAccountToken: false
        # A Service named vllm or llm-recover would otherwise set variables that those read.
        enableServiceLinks: false
        # The preStop pause, the drain timeout, and time for the driver to take the memory back.
        terminationGracePeriodSeconds: &grace 200
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 10001
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: engine
            image: llm-recover
            args:  # the followers' must be the same, but for --headless
              - vllm
              - serve
              - Qwen/Qwen3-32B
              - --port=8000
              - --tensor-parallel-size=16
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --master-port=29501
            env: &env
              - {name: LLM_RECOVER_SHADOWS, value: "1"}
              - {name: LLM_RECOVER_DRAIN_TIMEOUT, value: "120"}
              - {name: LLM_RECOVER_PEER_CERTIFICATE, value: /etc/llm-recover/peer.pem}
              - {name: LLM_RECOVER_WAIT_FOR_SHADOW, value: "1"}  # so that a rollout waits for it too
              - {name: LLM_RECOVER_DIR, value: /state/replica}
              - {name: HF_HOME, value: /cache/huggingface}
              - name: VLLM_HOST_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
              # The pod does not start without this Secret. docs/deployment.md creates it.
              - name: VLLM_API_KEY
                valueFrom:
                  secretKeyRef: {name: llm-keys, key: api-key}
            ports:
              - {name: http, containerPort: 8000}
            resources: &resources
              # (shadows + 1) x one engine's memory on this host, plus the shm volume. For each
              # further shadow add 64Gi here and 8Gi there. See docs/deployment.md.
              requests: {cpu: "32", memory: 152Gi}
              limits: {memory: 152Gi, nvidia.com/gpu: "8"}
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            startupProbe:
              httpGet: {path: /recover/live, port: http}
              periodSeconds: 2
              failureThreshold: 1800  # with LLM_RECOVER=0 it is answered only once the engine is up
            # Never /health: it fails while a host is missing, and a restart would lose the weights.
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
            lifecycle: &lifecycle
              preStop:  # until the Service has stopped sending requests to this replica
                exec:
                  command: [sleep, "10"]
            volumeMounts: &mounts
              - {name: shm, mountPath: /dev/shm}
              - {name: cache, mountPath: /cache}
              - {name: state, mountPath: /state}
              - {name: peer-certificate, mountPath: /etc/llm-recover, readOnly: true}
        volumes: &volumes
          - name: shm  # (shadows + 2) x 8Gi
            emptyDir: {medium: Memory, sizeLimit: 24Gi}
          - name: cache
            emptyDir: {}
          - name: state  # the records of failures outlast a container here
            emptyDir: {}
          - name: peer-certificate  # nor does the pod start without this one
            secret:
              secretName: llm-peer-certificate
              items:
                - {key: peer.pem, path: peer.pem}
              defaultMode: 288  # 0440: root owns the file, and fsGroup may read it
    workerTemplate:
      metadata:
        labels: *labels
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        terminationGracePeriodSeconds: *grace
        securityContext: *pod-security
        containers:
          - name: engine
            image: llm-recover
            args:
              - vllm
              - serve
              - Qwen/Qwen3-32B
              - --port=8000
              - --tensor-parallel-size=16
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --master-port=29501
              - --headless
            env: *env
            resources: *resources
            securityContext: *container-security
            # A follower has no HTTP port, and the leader's readiness speaks for the replica. Each
            # of these probes starts Python, so they are rare and patient.
            startupProbe:
              exec:
                command: [llm-recover, status]
              periodSeconds: 10
              timeoutSeconds: 10
              failureThreshold: 18
            livenessProbe:
              exec:
                command: [llm-recover, status]
              periodSeconds: 30
              timeoutSeconds: 20
              failureThreshold: 3
            lifecycle: *lifecycle
            volumeMounts: *mounts
        volumes: *volumes
