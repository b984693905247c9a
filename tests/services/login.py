"""Loaded by kopf, so that the operator uses no credentials other than the test's kubeconfig."""

import kopf

kopf.on.login()(kopf.login_with_kubeconfig)
