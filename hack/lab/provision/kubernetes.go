package provision

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
)

// startKubernetes returns when pods can be created and run on every node.
func startKubernetes(ctx context.Context, lab *cluster.Lab, api *apiClient) error {
	log.Print("starting Kubernetes")
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error { return startControlPlane(groupCtx, lab, api) })
	group.Go(func() error {
		err := onNodes(groupCtx, lab, func(ctx context.Context, node *cluster.Machine) error { return startRuntime(ctx, lab, node) })
		if err != nil {
			return err
		}
		return loadBaseImages(groupCtx, lab)
	})
	if err := group.Wait(); err != nil {
		return err
	}
	err := onNodes(ctx, lab, func(ctx context.Context, node *cluster.Machine) error {
		// The ranges are routed before any node registers, so they cannot be left to the controller manager.
		_, err := api.CoreV1().Nodes().Get(ctx, node.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			_, err = api.CoreV1().Nodes().Create(ctx, &corev1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: node.Name},
				Spec:       corev1.NodeSpec{PodCIDR: node.PodCIDRs[0].String(), PodCIDRs: texts(node.PodCIDRs)},
			}, metav1.CreateOptions{})
		}
		if err != nil {
			return err
		}
		if err := startKubelet(ctx, lab, node); err != nil {
			return err
		}
		if lab.CNI == cluster.CNIFlannel {
			if err := startFlannel(ctx, lab, node); err != nil {
				return err
			}
		}
		return awaitNode(ctx, lab, api, node)
	})
	if err != nil {
		return err
	}
	return await(ctx, lab, "the default ServiceAccount", lab.ControlPlane.LogPath(cluster.ControllerManager), func(ctx context.Context) error {
		_, err := api.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

func startControlPlane(ctx context.Context, lab *cluster.Lab, api *apiClient) error {
	control := lab.ControlPlane
	var serviceRanges []netip.Prefix
	for _, family := range lab.Families() {
		serviceRanges = append(serviceRanges, family.Services)
	}
	err := errors.Join(
		run(ctx, control, []string{cluster.Etcd, "--data-dir=/var/lib/etcd", "--unsafe-no-fsync", "--log-level=warn",
			"--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379",
			"--listen-peer-urls=http://127.0.0.1:2380", "--initial-advertise-peer-urls=http://127.0.0.1:2380",
			"--initial-cluster=default=http://127.0.0.1:2380",
		}),
		run(ctx, control, append([]string{cluster.APIServer,
			"--etcd-servers=http://127.0.0.1:2379",
			"--advertise-address=" + control.IPs[0].String(),
			fmt.Sprint("--secure-port=", apiServerPort),
			"--service-cluster-ip-range=" + commaList(serviceRanges),
			"--tls-cert-file=" + pkiDir + "apiserver.crt",
			"--tls-private-key-file=" + pkiDir + "apiserver.key",
			"--client-ca-file=" + pkiDir + "ca.crt",
			"--authorization-mode=Node,RBAC",
			"--enable-admission-plugins=NodeRestriction,PodNodeSelector",
			"--service-account-issuer=https://kubernetes.default.svc",
			"--service-account-key-file=" + pkiDir + "sa.key",
			"--service-account-signing-key-file=" + pkiDir + "sa.key",
			"--kubelet-certificate-authority=" + pkiDir + "ca.crt",
			"--kubelet-client-certificate=" + pkiDir + "apiserver-kubelet-client.crt",
			"--kubelet-client-key=" + pkiDir + "apiserver-kubelet-client.key",
			"--kubelet-preferred-address-types=InternalIP",
			"--enable-aggregator-routing", // No kube-proxy runs here, so webhooks are called at their pods.
			"--allow-privileged",
		}, alphaAPIs(lab)...)),
	)
	if err != nil {
		return err
	}
	err = await(ctx, lab, "the API server", control.LogPath(cluster.APIServer), func(ctx context.Context) error {
		return api.CoreV1().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	})
	if err != nil {
		return err
	}
	return errors.Join(
		run(ctx, control, []string{cluster.ControllerManager, "--leader-elect=false", "--secure-port=0",
			"--kubeconfig=" + kubernetesDir + "controller-manager.conf",
			"--use-service-account-credentials",
			"--service-account-private-key-file=" + pkiDir + "sa.key",
			"--root-ca-file=" + pkiDir + "ca.crt",
			"--kube-api-qps=200", "--kube-api-burst=400",
		}),
		run(ctx, control, []string{cluster.Scheduler, "--leader-elect=false", "--secure-port=0",
			"--kubeconfig=" + kubernetesDir + "scheduler.conf",
		}),
	)
}

// alphaAPIs returns the flags that turn on those which Drover serves.
func alphaAPIs(lab *cluster.Lab) []string {
	if version.MustParse(cmp.Or(lab.Versions.Kubernetes, cache.DefaultKubernetes)).LessThan(version.MajorMinor(1, 37)) {
		return nil
	}
	return []string{"--feature-gates=EvictionRequestAPI=true", "--runtime-config=lifecycle.k8s.io/v1alpha1=true"}
}

func awaitNode(ctx context.Context, lab *cluster.Lab, api *apiClient, node *cluster.Machine) error {
	err := await(ctx, lab, node.Name, node.LogPath(cluster.Kubelet), func(ctx context.Context) error {
		object, err := api.CoreV1().Nodes().Get(ctx, node.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		return nodeReady(object)
	})
	if err != nil {
		return err
	}
	return await(ctx, lab, "Services on "+node.Name, node.LogPath(cluster.KubeProxy), func(ctx context.Context) error {
		service, err := api.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
		defer cancel()
		conn, err := node.DialContext(ctx, "tcp", net.JoinHostPort(service.Spec.ClusterIP, "443"))
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

func nodeReady(node *corev1.Node) error {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady && condition.Status != corev1.ConditionTrue {
			return errors.New(condition.Message)
		}
	}
	// A new Node has this taint until its kubelet has reported ready.
	for _, taint := range node.Spec.Taints {
		if taint.Key == corev1.TaintNodeNotReady || taint.Key == corev1.TaintNodeUnreachable {
			return fmt.Errorf("it has the taint %s", taint.Key)
		}
	}
	if len(node.Status.Conditions) == 0 {
		return errors.New("its kubelet has not reported")
	}
	return nil
}

// onNodes calls do for all nodes at once, and returns the first error.
func onNodes(ctx context.Context, lab *cluster.Lab, do func(context.Context, *cluster.Machine) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, node := range lab.Nodes {
		group.Go(func() error { return do(ctx, node) })
	}
	return group.Wait()
}
