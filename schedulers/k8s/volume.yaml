# A volume for run folders, data and caches: kubectl -n NAMESPACE apply -f volume.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: stagerun}
spec:
  # A job on several nodes needs a class that offers this. `kubectl get storageclass` lists them.
  accessModes: [ReadWriteMany]
  # storageClassName: nfs
  resources: {requests: {storage: 200Gi}}
