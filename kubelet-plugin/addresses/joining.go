package addresses

import (
	"context"
	"fmt"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/network/kept"
)

// readOwn asks the API server until the node has ranges, since they never change after that.
func (k *Keeper) readOwn(ctx context.Context, needed bool) error {
	if !needed || len(k.own.Spec.PodCIDRs) > 0 || time.Since(k.ownRead) < repairInterval {
		return nil
	}
	own, err := k.fetchOwn(ctx)
	if err == nil {
		k.own, k.ownRead = own, time.Now()
	}
	return err
}

// fetchOwn returns a zero Node if there is none.
func (k *Keeper) fetchOwn(ctx context.Context) (own corev1.Node, err error) {
	if err := k.cluster.API().Get(ctx, client.ObjectKey{Name: k.cluster.Node}, &own); client.IgnoreNotFound(err) != nil {
		return own, fmt.Errorf("read the node's pod ranges: %w", err)
	}
	return own, nil
}

// Network returns the node's HostLocalNetwork.
func (k *Keeper) Network(ctx context.Context) (string, error) {
	ipam, err := k.runtime.IPAM(ctx)
	if folder := string(ipam.HostLocal); filepath.Dir(folder) == kept.UsualHostLocal {
		return filepath.Base(folder), nil
	}
	return "", err
}

// store returns host-local's folder, or "" if the node has none. Many CNIs are configured only once the node has its
// ranges, so one that is joining goes by the other nodes.
func (k *Keeper) store(ctx context.Context, joining bool) (kept.HostLocal, error) {
	ipam, err := k.runtime.IPAM(ctx)
	if err != nil || ipam.Configured || !joining {
		return ipam.HostLocal, err
	}
	peers, err := k.cluster.MigrationNodes(ctx)
	var commonest string
	counts := map[string]int{}
	for _, peer := range peers {
		if name := peer.Status.HostLocalNetwork; name != "" {
			if counts[name]++; counts[name] > counts[commonest] {
				commonest = name
			}
		}
	}
	if commonest == "" {
		return "", err
	}
	return kept.HostLocal(filepath.Join(kept.UsualHostLocal, commonest)), nil
}

// welcomeRanges lets the Node be given ranges with kept addresses.
func (k *Keeper) welcomeRanges(ctx context.Context) error {
	if k.own.Annotations[v1alpha1.AnnotationAddressesReserved] == string(k.own.UID) {
		return nil
	}
	marked := k.own.DeepCopy()
	metav1.SetMetaDataAnnotation(&marked.ObjectMeta, v1alpha1.AnnotationAddressesReserved, string(k.own.UID))
	if err := k.cluster.API().Patch(ctx, marked, client.MergeFrom(&k.own)); err != nil {
		return fmt.Errorf("annotate the Node: %w", err)
	}
	k.own = *marked
	return nil
}
