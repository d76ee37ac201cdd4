package nodesetup

import (
	"context"
	"errors"
	"fmt"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

func connect(kubeconfig string) (client.Client, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("read the kubelet's kubeconfig (--kubeconfig): %w", err)
	}
	config.Timeout = callTimeout
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), authenticationv1.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	return client.New(config, client.Options{Scheme: scheme})
}

// NodeName asks the API server which node a kubeconfig stands for.
func NodeName(ctx context.Context, kubeconfig string) (string, error) {
	api, err := connect(kubeconfig)
	if err != nil {
		return "", err
	}
	var review authenticationv1.SelfSubjectReview
	if err := api.Create(ctx, &review); err != nil {
		return "", fmt.Errorf("ask the API server, as %s: %w", kubeconfig, err)
	}
	name, isNode := strings.CutPrefix(review.Status.UserInfo.Username, "system:node:")
	if !isNode {
		return "", fmt.Errorf("%s is the kubeconfig of %s, and the agent needs the kubelet's (--kubeconfig)", kubeconfig, name)
	}
	return name, nil
}

// clusterLacksDrover reports whether a request failed as it does before the chart is installed, or after it is
// removed, which leaves the resources and takes the nodes' rights.
func clusterLacksDrover(err error) bool {
	return meta.IsNoMatchError(err) || apierrors.IsNotFound(err) || apierrors.IsForbidden(err)
}
