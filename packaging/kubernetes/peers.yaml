# Lists the nodes for a nodegate that runs under systemd, in a cluster whose pods are routed by the cloud, as on EKS.
# nodegate reads this Service's endpoints from kube-proxy's rules. Nothing connects to it, and the pods only sleep.
# The manifest of `nodegate generate kubernetes` has its own nodegate-peers Service, so do not apply both.
apiVersion: v1
kind: Service
metadata:
  name: nodegate-peers
  namespace: kube-system
spec:
  selector:
    app.kubernetes.io/name: nodegate-peers
  publishNotReadyAddresses: true
  ports:
    - port: 10270
      protocol: TCP
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodegate-peers
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodegate-peers
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodegate-peers
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: pause
          image: registry.k8s.io/pause:3.10
          securityContext:
            runAsUser: 65535
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
