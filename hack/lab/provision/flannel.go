package provision

import (
	"context"
	"errors"
	"fmt"

	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/supervisor"
)

const flannelConfig = "/etc/kube-flannel/net-conf.json"

func checkCNI(options Options) error {
	switch {
	case options.CNI != "" && options.CNI != cluster.CNIFlannel:
		return fmt.Errorf("--cni takes %s, not %q", cluster.CNIFlannel, options.CNI)
	case options.CNI != "" && options.VM:
		return errors.New("--cni does not go with --vm")
	}
	return nil
}

// startFlannel returns when the node has a route to each other's pods. The node's CNI configuration is
// what flannel's plugin would hand to the bridge plugin.
func startFlannel(ctx context.Context, lab *cluster.Lab, node *cluster.Machine) error {
	program, err := cache.Flannel(ctx)
	if err != nil {
		return err
	}
	families := lab.Families()
	config := fmt.Appendf(nil, `{"Network": %q, "EnableIPv6": %t, "IPv6Network": %q, "Backend": {"Type": "vxlan"}}`, families[0].Pods, lab.DualStack, families[len(families)-1].Pods)
	err = errors.Join(installProgram(ctx, node, cluster.Flannel, program), node.Install(ctx, flannelConfig, config, 0o644))
	if err != nil {
		return err
	}
	err = node.Services.Apply(supervisor.Spec{Name: cluster.Flannel, Env: []string{"NODE_NAME=" + node.Name}, Command: []string{
		cluster.Flannel, "--kube-subnet-mgr", "--ip-masq", "--iface=" + uplink, "--kubeconfig-file=" + addonsKubeconfig,
	}})
	if err != nil {
		return err
	}
	return await(ctx, lab, "flannel on "+node.Name, node.LogPath(cluster.Flannel), func(ctx context.Context) error {
		_, err := node.Run(ctx, "sh", "-c", `test "$(ip route list dev flannel.1 | wc -l)" = "$0"`, fmt.Sprint(len(lab.Nodes)-1))
		return err
	})
}
