# The rights that submitting, watching and cancelling jobs take: kubectl -n NAMESPACE apply -f rbac.yaml
# The jobs' own pods need none.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: stagerun-submitter}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
  # OpenShift asks for this before an object may name a Job as its owner.
  - {apiGroups: [batch], resources: [jobs/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [services, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # Only for the checks before submission, which pass over what they may not read.
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims, serviceaccounts], verbs: [get]}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: stagerun-submitter}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: stagerun-submitter}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stagerun-submitter}
# Add your users or groups here.
subjects:
  - {kind: ServiceAccount, name: stagerun-submitter}
