# Shards behind nginx, with no front: kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/shards.yaml
  - kubernetes/nginx.yaml
patches:
  - path: kubernetes/without-front.yaml
configMapGenerator:
  - name: pane-nginx
    files: [nginx.conf]
