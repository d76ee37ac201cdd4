package provision

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"drover.dev/drover/hack/lab/cluster"
)

const (
	kubernetesDir = "/etc/kubernetes/"
	pkiDir        = kubernetesDir + "pki/"
	apiServerPort = 6443
)

// authority is the lab's CA. Its key is never stored: all is issued when the lab is created.
type authority struct {
	key         *ecdsa.PrivateKey
	certificate *x509.Certificate
	server      string
}

// issueCredentials gives each program its own identity, at the paths that kubeadm uses.
func issueCredentials(ctx context.Context, lab *cluster.Lab) error {
	control := lab.ControlPlane
	ca, err := newAuthority("https://" + netip.AddrPortFrom(control.IPs[0], apiServerPort).String())
	if err != nil {
		return err
	}
	signingKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	apiServer := serverIdentity(append(control.IPs[:1:1], lab.Families()[0].Services.Addr().Next()),
		"kubernetes", "kubernetes.default", "kubernetes.default.svc")
	admin, err := ca.kubeconfig(clientIdentity("admin", "system:masters"))
	if err != nil {
		return err
	}
	errs := []error{
		control.Install(ctx, pkiDir+"sa.key", signingKey, 0o600),
		ca.writePair(ctx, control, pkiDir+"apiserver", apiServer),
		ca.writePair(ctx, control, pkiDir+"apiserver-kubelet-client", clientIdentity("kube-apiserver", "system:masters")),
		os.WriteFile(cluster.Kubeconfig, admin, 0o600),
		ca.writeKubeconfig(ctx, control, kubernetesDir+"controller-manager.conf", clientIdentity("system:kube-controller-manager")),
		ca.writeKubeconfig(ctx, control, kubernetesDir+"scheduler.conf", clientIdentity("system:kube-scheduler")),
	}
	for _, m := range lab.Machines() {
		errs = append(errs, m.Install(ctx, pkiDir+"ca.crt", certificatePEM(ca.certificate.Raw), 0o644),
			ca.writeKubeconfig(ctx, m, addonsKubeconfig, clientIdentity("addons", "system:masters")))
	}
	for _, node := range lab.Nodes {
		errs = append(errs,
			ca.writePair(ctx, node, pkiDir+"kubelet", serverIdentity(node.IPs, node.Name)),
			ca.writeKubeconfig(ctx, node, kubernetesDir+"kubelet.conf", clientIdentity("system:node:"+node.Name, "system:nodes")),
			ca.writeKubeconfig(ctx, node, kubernetesDir+"kube-proxy.conf", clientIdentity("system:kube-proxy")),
		)
	}
	return errors.Join(errs...)
}

func newAuthority(server string) (*authority, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	certificate, err := cert.NewSelfSignedCACert(cert.Config{CommonName: "drover-lab", NotBefore: time.Now().Add(-time.Hour)}, key)
	return &authority{key, certificate, server}, err
}

func clientIdentity(user string, groups ...string) x509.Certificate {
	return x509.Certificate{
		Subject:     pkix.Name{CommonName: user, Organization: groups},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
}

func serverIdentity(ips []netip.Addr, names ...string) x509.Certificate {
	identity := x509.Certificate{
		Subject:     pkix.Name{CommonName: names[0]},
		DNSNames:    names,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, ip := range ips {
		identity.IPAddresses = append(identity.IPAddresses, net.IP(ip.AsSlice()))
	}
	return identity
}

// issue returns a new certificate and its key, as PEM.
func (a *authority) issue(identity x509.Certificate) (certificate, key []byte, err error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	identity.NotBefore, identity.NotAfter = a.certificate.NotBefore, a.certificate.NotAfter
	identity.KeyUsage = x509.KeyUsageDigitalSignature
	der, err := x509.CreateCertificate(rand.Reader, &identity, a.certificate, private.Public(), a.key)
	if err != nil {
		return nil, nil, err
	}
	key, err = keyutil.MarshalPrivateKeyToPEM(private)
	return certificatePEM(der), key, err
}

// writePair writes stem.crt and stem.key.
func (a *authority) writePair(ctx context.Context, m *cluster.Machine, stem string, identity x509.Certificate) error {
	certificate, key, err := a.issue(identity)
	if err != nil {
		return err
	}
	return errors.Join(m.Install(ctx, stem+".crt", certificate, 0o644), m.Install(ctx, stem+".key", key, 0o600))
}

func (a *authority) writeKubeconfig(ctx context.Context, m *cluster.Machine, path string, identity x509.Certificate) error {
	content, err := a.kubeconfig(identity)
	if err != nil {
		return err
	}
	return m.Install(ctx, path, content, 0o600)
}

func (a *authority) kubeconfig(identity x509.Certificate) ([]byte, error) {
	certificate, key, err := a.issue(identity)
	if err != nil {
		return nil, err
	}
	const name = "lab"
	return clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: a.server, CertificateAuthorityData: certificatePEM(a.certificate.Raw)}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {ClientCertificateData: certificate, ClientKeyData: key}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	})
}

func certificatePEM(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: der})
}
