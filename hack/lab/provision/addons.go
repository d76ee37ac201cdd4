package provision

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/disks"
)

const (
	addonsKubeconfig = kubernetesDir + "addons.conf"
	corefile         = "/etc/coredns/Corefile"
)

// startAddons starts what most clusters have beside Kubernetes. Emulated nodes have no CPU to spare for their part.
func startAddons(ctx context.Context, lab *cluster.Lab, api *apiClient) error {
	if lab.Parts.CoreDNS == "" {
		return nil // An earlier release has made this lab.
	}
	if err := startDNS(ctx, lab, api); err != nil || lab.VM != nil {
		return err
	}
	return errors.Join(startDisks(ctx, lab, api), onNodes(ctx, lab, func(ctx context.Context, node *cluster.Machine) error {
		return errors.Join(masquerade(ctx, lab, node), startPolicies(ctx, lab, node))
	}))
}

// runProgram installs a program of the host's, and keeps it running as the service of that name.
func runProgram(ctx context.Context, m *cluster.Machine, source, name string, args ...string) error {
	if err := installProgram(ctx, m, name, source); err != nil {
		return err
	}
	return run(ctx, m, append([]string{name}, args...), programDir+name)
}

func installProgram(ctx context.Context, m *cluster.Machine, name, source string) error {
	content, err := os.ReadFile(source)
	if err != nil {
		return fmt.Errorf("%w (run `make build`)", err)
	}
	return m.Install(ctx, programDir+name, content, 0o755)
}

// startDNS runs CoreDNS on the control plane, where no test of a node takes it away. It has no cache that would hide a gap.
func startDNS(ctx context.Context, lab *cluster.Lab, api *apiClient) error {
	control := lab.ControlPlane
	if err := control.Install(ctx, corefile, []byte(".:53 {\nkubernetes cluster.local {\nkubeconfig "+addonsKubeconfig+"\n}\n}\n"), 0o644); err != nil {
		return err
	}
	named := metav1.ObjectMeta{Name: "kube-dns", Labels: map[string]string{discoveryv1.LabelServiceName: "kube-dns"}}
	service := &corev1.Service{ObjectMeta: named, Spec: corev1.ServiceSpec{ClusterIP: cluster.DNS.String()}}
	slice := &discoveryv1.EndpointSlice{ObjectMeta: named, AddressType: discoveryv1.AddressTypeIPv4, Endpoints: []discoveryv1.Endpoint{{Addresses: []string{control.IPs[0].String()}}}}
	for name, protocol := range map[string]corev1.Protocol{"dns": corev1.ProtocolUDP, "dns-tcp": corev1.ProtocolTCP} {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{Name: name, Protocol: protocol, Port: 53})
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &name, Protocol: &protocol, Port: new(int32(53))})
	}
	// The slice comes first, since a second Service is refused for its address and not for its name.
	_, err := api.DiscoveryV1().EndpointSlices(metav1.NamespaceSystem).Create(ctx, slice, metav1.CreateOptions{})
	if err == nil {
		_, err = api.CoreV1().Services(metav1.NamespaceSystem).Create(ctx, service, metav1.CreateOptions{})
	}
	return errors.Join(client.IgnoreAlreadyExists(err), runProgram(ctx, control, lab.Parts.CoreDNS, cluster.CoreDNS, "-conf", corefile))
}

func startDisks(ctx context.Context, lab *cluster.Lab, api *apiClient) error {
	_, driverErr := api.StorageV1().CSIDrivers().Create(ctx, &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: disks.Driver}, Spec: storagev1.CSIDriverSpec{
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral},
	}}, metav1.CreateOptions{})
	_, classErr := api.StorageV1().StorageClasses().Create(ctx, &storagev1.StorageClass{
		ObjectMeta:  metav1.ObjectMeta{Name: "disks", Annotations: map[string]string{"storageclass.kubernetes.io/is-default-class": "true"}},
		Provisioner: disks.Driver,
	}, metav1.CreateOptions{})
	program := filepath.Join(lab.Checkout, "bin", cluster.Disks)
	return errors.Join(client.IgnoreAlreadyExists(driverErr), client.IgnoreAlreadyExists(classErr),
		runProgram(ctx, lab.ControlPlane, program, cluster.Disks, "control", addonsKubeconfig),
		onNodes(ctx, lab, func(ctx context.Context, node *cluster.Machine) error {
			return runProgram(ctx, node, program, cluster.Disks, "node", node.Name)
		}))
}

// masquerade hides what pods send to anything but pods, as kindnet and Calico do. flannel has its own rules for that.
func masquerade(ctx context.Context, lab *cluster.Lab, node *cluster.Machine) error {
	if lab.CNI == cluster.CNIFlannel {
		return nil
	}
	rules := "add table inet lab; add chain inet lab masq { type nat hook postrouting priority 101; }; flush chain inet lab masq"
	for i, family := range lab.Families() {
		rules += fmt.Sprintf("; add rule inet lab masq %s saddr %s %[1]s daddr != %[2]s masquerade fully-random", []string{"ip", "ip6"}[i], family.Pods)
	}
	_, err := node.Run(ctx, "nft", rules)
	return err
}

// startPolicies runs kube-router for NetworkPolicy alone, as k3s does. This release cannot load its own IPv6 rules.
func startPolicies(ctx context.Context, lab *cluster.Lab, node *cluster.Machine) error {
	return runProgram(ctx, node, lab.Parts.KubeRouter, cluster.KubeRouter, "--run-router=false", "--run-service-proxy=false",
		"--kubeconfig="+addonsKubeconfig, "--hostname-override="+node.Name, fmt.Sprint("--service-cluster-ip-range=", lab.Families()[0].Services))
}
