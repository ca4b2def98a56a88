apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  template:
    spec:
      containers:
        - name: engine
          args:
            - sglang
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --enable-metrics
            - --api-key=$(API_KEY)
            - --admin-api-key=$(ADMIN_API_KEY)
          env:
            - {name: VLLM_API_KEY, $patch: delete}
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: llm-keys, key: api-key}
            - name: ADMIN_API_KEY
              valueFrom:
                secretKeyRef: {name: llm-keys, key: admin-api-key}
