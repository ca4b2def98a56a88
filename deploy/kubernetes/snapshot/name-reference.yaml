# When an overlay renames the Deployment, kustomize renames its folders on the node too.
nameReference:
  - kind: Deployment
    fieldSpecs:
      - kind: Deployment
        path: spec/template/metadata/annotations/llm-recover\/deployment
