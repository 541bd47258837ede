# One Website. `kubectl get websites` shows its URL.
apiVersion: doorman.internal/v1
kind: Website
metadata:
  name: hello
spec:
  gitRepo: https://github.com/octocat/Spoon-Knife.git
  host: hello.example.com
