# LeaderWorkerSet labels its pods with its name. When an overlay renames it, the selectors follow.
nameReference:
  - kind: LeaderWorkerSet
    fieldSpecs:
      - kind: Service
        path: spec/selector/leaderworkerset.sigs.k8s.io\/name
      - kind: NetworkPolicy
        path: spec/podSelector/matchLabels/leaderworkerset.sigs.k8s.io\/name
      - kind: NetworkPolicy
        path: spec/ingress/from/podSelector/matchLabels/leaderworkerset.sigs.k8s.io\/name
