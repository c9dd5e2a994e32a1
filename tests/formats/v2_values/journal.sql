PRAGMA application_id = 1245793358;
PRAGMA user_version = 2;
PRAGMA journal_mode = WAL;
BEGIN TRANSACTION;
CREATE TABLE buckets (id TEXT PRIMARY KEY, held INTEGER NOT NULL, started INTEGER NOT NULL,
        pauses INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE chunks (run_id TEXT NOT NULL, number INTEGER NOT NULL, path TEXT NOT NULL, step TEXT NOT NULL,
        attempt INTEGER NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run_id, number));
CREATE TABLE endings (run_id TEXT NOT NULL, seq INTEGER NOT NULL, at INTEGER NOT NULL,
        PRIMARY KEY (run_id, seq)) WITHOUT ROWID;
CREATE TABLE entries (run_id TEXT NOT NULL, seq INTEGER NOT NULL, body TEXT NOT NULL, hash BLOB NOT NULL,
        PRIMARY KEY (run_id, seq));
INSERT INTO "entries" VALUES('models',1,'{"type":"run_created","workflow":"models","target":{"kind":"python","name":"models","file":"flow.py","module":"flow","root":"."},"cwd":".","input":{"given":{"name":"given","eMail":null,"tags":[]},"order":{"amount":2,"change":{"name":null,"eMail":null,"tags":[]},"tries":1}},"digest":"a6f8c831214972450922081295f2d7d004b6ed41d15b3024c847ac3ef710960a","nonce":"8edcc26c0f6c7256a71a8ede6b954ad9","source":"63539245ae20f95455997a9dfbf14e9979cce2588238de636fd2d11bf9d2a2ca","user":"operator","notes":{"given":{"fields":{"tags":{"is":"set","of":[]}},"hidden":{"_source":"form"},"set":["name"]},"order":{"fields":{"change":{"fields":{"tags":{"is":"set","of":[]}},"hidden":{"_source":"form"},"set":[]},"tries":1}}},"notes_digest":"f6101095868458fed3643cd067b4ef9688bdf0ccd6d363170243790386027c1a","at":1893456000000000}',X'32C842CA7FE5F56DCB6BC88E823E1642E89D76E5A6B76D219A5912542F3368B8');
INSERT INTO "entries" VALUES('models',2,'{"type":"run_claimed","epoch":1,"pid":1,"source":"63539245ae20f95455997a9dfbf14e9979cce2588238de636fd2d11bf9d2a2ca","alone":true,"at":1893456000000000}',X'EA2196D3E4D2D698C000B9743CAF3AFCBB2FE69162F38513B02A5A7B56A728DA');
INSERT INTO "entries" VALUES('models',3,'{"type":"transitioned","path":"/","trigger":"start","state":"running","at":1893456000000000}',X'A9A0A6F7088AA7993CCB1E14145F61F7FEAE3B9BC437A43425731D745B23017F');
INSERT INTO "entries" VALUES('models',4,'{"type":"step_started","path":"/","position":0,"name":"draft","effect":"once","key":"2abf2969ef4b8931fd0c22424ee8d917","digest":"b2c9ee672db13673e38e84d0da1a6e765c88b3d0f1dc65244d3f736045aa5c84","input":{"name":"A"},"at":1893456000000000}',X'35AB61733AD2E00F55E32C094A5CE58AC20DA425D60A15C5CF97B3E533ABC270');
INSERT INTO "entries" VALUES('models',5,'{"type":"step_finished","path":"/","position":0,"result":{"name":"A","eMail":null,"tags":["b","a"]},"notes":{"fields":{"tags":{"is":"set","of":["a","b"]}},"hidden":{"_source":"form"},"set":["name","tags"]},"at":1893456000000000}',X'A564C43D36F2EA9387F0E656505CCCDFCD70C5F0CCDF2C51415CA355A7A4CA3D');
INSERT INTO "entries" VALUES('models',6,'{"type":"step_started","path":"/","position":1,"name":"send","effect":"once","key":"5f90225b8e47cb55f16396ced5748e6e","digest":"2b255c2cf1ac44d16f578f41fe2258f9f2a5d639059dab92151790acd44bc478","input":{"change":{"name":"A","tags":["a","b"]},"more":["1.0","2026-07-01T00:00:00+02:00",["x","y"],{"name":"u","password":"**********"}],"order":{"amount":1.0,"change":{"name":"B"},"tries":2}},"notes_digest":"171e0a1db3f399ca9db1ef39c71f0a07fcb98f30fefd1b1a0ada2f20fb65828b","at":1893456000000000}',X'93D4FA54FFD6D9EB61D3A0484596712E5F37AA2C7BCF97849B64B5BB3B95F731');
INSERT INTO "entries" VALUES('models',7,'{"type":"step_finished","path":"/","position":1,"result":{"name":"A"},"at":1893456000000000}',X'E6E7F94C10111B0D55923F8493C93C0BBAB2B3565707E6D9FA83F3EA1D58BACD');
INSERT INTO "entries" VALUES('models',8,'{"type":"step_started","path":"/","position":2,"name":"tell","effect":"once","key":"6037e0122c363bce0b0b0739f75f843c","digest":"267469a8c09c61e213fee52f2ddbd03b0b9486293c9725c32081f7885b820ded","input":{"what":["name"]},"at":1893456000000000}',X'F5E013CDEA74F2A47FAE21F08C659E5BA0C7FB632C2FC81B6B57728EE54C2293');
INSERT INTO "entries" VALUES('models',9,'{"type":"step_finished","path":"/","position":2,"result":null,"at":1893456000000000}',X'518783BACEA8B326A09D665F1B44D5C6F881A5B0C9D65C80BC945A6592B9EBB1');
INSERT INTO "entries" VALUES('models',10,'{"type":"step_started","path":"/","position":3,"name":"connect","effect":"once","key":"f3c4d804e4c7a0a4668a8a401d659b35","digest":"44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a","input":{},"at":1893456000000000}',X'E3CA50B150C9F18DC42D6EB5D54799A06F2EA3C72F67E3D742B6D3CDD4949417');
INSERT INTO "entries" VALUES('models',11,'{"type":"step_finished","path":"/","position":3,"result":null,"at":1893456000000000}',X'C0E03341434432EA8E1EE0C6367B9830F65F03875ED619FDEB7BE6596EEFAC9A');
INSERT INTO "entries" VALUES('models',12,'{"type":"request_opened","path":"/","position":4,"id":"r1","kind":"question","subject":"Which change?","digest":"acf6ebf03cb281f600c0739c408ad6c734fbd501fb53dc5b0910d3989ecfad9f","schema":{"$id":"urn:jalon:Change","properties":{"name":{"anyOf":[{"type":"string"},{"type":"null"}],"default":null,"title":"Name"},"eMail":{"anyOf":[{"type":"string"},{"type":"null"}],"default":null,"title":"Email"},"tags":{"default":[],"items":{"type":"string"},"title":"Tags","type":"array","uniqueItems":true}},"title":"Change","type":"object"},"at":1893456000000000}',X'A1E728314B727EDB8C47FD26A01690F82D1D3C34625FB5AE84820D5AA121AD4C');
INSERT INTO "entries" VALUES('models',13,'{"type":"transitioned","path":"/","trigger":"wait","state":"waiting","at":1893456000000000}',X'B800C1527BE9363F87974F9F9625586B5D6655699F3981E27E205B07F6211E5F');
INSERT INTO "entries" VALUES('models',14,'{"type":"run_parked","at":1893456000000000}',X'E9B65716AC1504240FC2D69215A9D543FABEE6BB307BDF064F9BA3E02F4955BE');
INSERT INTO "entries" VALUES('sets',1,'{"type":"run_created","workflow":"sets","target":{"kind":"python","name":"sets","file":"flow.py","module":"flow","root":"."},"cwd":".","input":{"given":["q","r","s","p"]},"digest":"3c2a1839aeafbac914b7339e0f3b025709c67407ec960d95d41c15729de2d660","nonce":"82c6db3dbf4ab47132dfd1d9d1bf8525","source":"63539245ae20f95455997a9dfbf14e9979cce2588238de636fd2d11bf9d2a2ca","user":"operator","notes":{"given":{"is":"frozenset","of":["p","q","r","s"]}},"notes_digest":"918191fef1b253548ec5cbeac5b0652db4ef58b985bc1122f15d894f7364c61c","at":1893456000000000}',X'9D7458EFE84CDCFF68B12334C5CC7CC9B9BAFEA8E96F6DE87BF48E40A7DD3DF2');
INSERT INTO "entries" VALUES('sets',2,'{"type":"run_claimed","epoch":1,"pid":1,"source":"63539245ae20f95455997a9dfbf14e9979cce2588238de636fd2d11bf9d2a2ca","alone":true,"at":1893456000000000}',X'CC28E046FFE04651223464FC542ED165CF15E40DEB78FAA8B973A0427E6849A0');
INSERT INTO "entries" VALUES('sets',3,'{"type":"transitioned","path":"/","trigger":"start","state":"running","at":1893456000000000}',X'7634C64E479ED581C1A0984347A50E95804DF33BF187D5C85D4EEB4FBE3F233D');
INSERT INTO "entries" VALUES('sets',4,'{"type":"step_started","path":"/","position":0,"name":"names","effect":"once","key":"d22fbca5034a97dd218eb0a739d0bbca","digest":"44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a","input":{},"at":1893456000000000}',X'AC12C0AB2B1B4A632D415B14054CA9D09D59192B2D2C9DCE2D40EC0E2360180F');
INSERT INTO "entries" VALUES('sets',5,'{"type":"step_finished","path":"/","position":0,"result":["ann","bob","ed","di","cy"],"notes":{"is":"set","of":["ann","bob","cy","di","ed"]},"at":1893456000000000}',X'6B8E912FECAE5EFCA01E14CE00366E8312743B8CBE5CCB532B25E9553D98E286');
INSERT INTO "entries" VALUES('sets',6,'{"type":"step_started","path":"/","position":1,"name":"tell","effect":"once","key":"42acb6e1ddf6be7e0e94c1f655ba5830","digest":"e36a0d3d218f8f1f07a4fd8696bfed4e2708cd97f13cfa320111e76d0de7d655","input":{"what":"p"},"at":1893456000000000}',X'3469F9266097D29FF91505B08C8A153468D5839E2FEB6B064411DD9A5B9F6600');
INSERT INTO "entries" VALUES('sets',7,'{"type":"step_finished","path":"/","position":1,"result":null,"at":1893456000000000}',X'FD335B1F3B93787999857F51C849ACF874F24CEEDA0FA973BF1E58421CFFA4EE');
INSERT INTO "entries" VALUES('sets',8,'{"type":"step_started","path":"/","position":2,"name":"tell","effect":"once","key":"85a6bf0f772324dd610a7eda11ee68c6","digest":"2af8b992541624e0558e785641426bab471945c317a277a99ee1488bea07d2be","input":{"what":"q"},"at":1893456000000000}',X'A956C40DB6EBB10C9888290BBC97C8CDC4B43171651BD518D97806A8D50EECB4');
INSERT INTO "entries" VALUES('sets',9,'{"type":"step_finished","path":"/","position":2,"result":null,"at":1893456000000000}',X'A1F35B61E5943A5FD6A39DD940696EA5DBFD1DFC3D32689B5DA56F96DC475C9C');
INSERT INTO "entries" VALUES('sets',10,'{"type":"step_started","path":"/","position":3,"name":"tell","effect":"once","key":"00c9564be677ca9411196885a774b102","digest":"3de5ca88009a80537cc5fbe908a30d76ad93884b75f8314f716bf8b2d88e50a7","input":{"what":"r"},"at":1893456000000000}',X'916BD3CBC2E9213706DB1A73A43FAE4C3944B523E6EDACFE0180ACD6BF593EC5');
INSERT INTO "entries" VALUES('sets',11,'{"type":"step_finished","path":"/","position":3,"result":null,"at":1893456000000000}',X'58E95389A65EA3E5C1810AEA978C25B9910D4EEAF4746FE95428D6BFF7539359');
INSERT INTO "entries" VALUES('sets',12,'{"type":"step_started","path":"/","position":4,"name":"tell","effect":"once","key":"e071247f9444e5068171abb54e08e8a3","digest":"704bcf1e7f716a759af959cab9f9f6155538b75ad2bd18cfe70074d6b4b61371","input":{"what":"s"},"at":1893456000000000}',X'B57D1E6A075E22542384A1CD24C1B2CD1E19F7A62DCBB03B3B55FF99DFD1A29B');
INSERT INTO "entries" VALUES('sets',13,'{"type":"step_finished","path":"/","position":4,"result":null,"at":1893456000000000}',X'97813CF7E7F6964E0FD172ACF94647D078007DB055440B63C85C798C7632D824');
INSERT INTO "entries" VALUES('sets',14,'{"type":"step_started","path":"/","position":5,"name":"tell","effect":"once","key":"3f839e47010e6c9f617e5ba9ccd7b97d","digest":"a3a6aedb02fc3f6f084f642375d28581a5bbb75f86e74093c4b3dfe51ee5a44d","input":{"what":"ann"},"at":1893456000000000}',X'78D11B9A0287F03913A2FB1B15D782556AE19BB453C7EBD8BFCD8AB3ED016B50');
INSERT INTO "entries" VALUES('sets',15,'{"type":"step_finished","path":"/","position":5,"result":null,"at":1893456000000000}',X'B99D2F453EFD491894FAA177DD28D8F259127145AD4E44FEFE341506D1EEFF40');
INSERT INTO "entries" VALUES('sets',16,'{"type":"step_started","path":"/","position":6,"name":"tell","effect":"once","key":"0fb0d4d91fb1e3827393ef4682676f1f","digest":"dacbafe6542f40ca7f1558939c87a1d09f42171f13bceb48fa316fb827f71a3c","input":{"what":"bob"},"at":1893456000000000}',X'3755CB9EC7C5D1B4D43C0F8518A250C3695729CFBBF9A018BF71AAEBD827A8B8');
INSERT INTO "entries" VALUES('sets',17,'{"type":"step_finished","path":"/","position":6,"result":null,"at":1893456000000000}',X'3C07BDCDE7B8E7BB13741AE181A2B9AB52BED169BF3D7E08177447513C5DF723');
INSERT INTO "entries" VALUES('sets',18,'{"type":"step_started","path":"/","position":7,"name":"tell","effect":"once","key":"02c71e0d0ea6b7e98174838f35ab64de","digest":"5c2db31693f31b10876f5e7bbc6bfbbb3f4b5464284824cf3627128baa7806f9","input":{"what":"cy"},"at":1893456000000000}',X'3A7B87768FA1CEE966441FFD1548D1F5DDDEF9BC4D2840942A2853BFE7A9E09D');
INSERT INTO "entries" VALUES('sets',19,'{"type":"step_finished","path":"/","position":7,"result":null,"at":1893456000000000}',X'157B2E64CF52DDE019EC1D7E3321283192B4573D859F1BCFA844D7195AF3B793');
INSERT INTO "entries" VALUES('sets',20,'{"type":"step_started","path":"/","position":8,"name":"tell","effect":"once","key":"4ee5f81463248edc9a613d32e1a40a75","digest":"9b4dd4e244fc8a7e70562afca209e8039a795cf1742682258f8022805d437969","input":{"what":"di"},"at":1893456000000000}',X'08BF4F07A6EBA54D0DA6A730E2551E2661A5A754F4046DC76A74B8C34C6551F1');
INSERT INTO "entries" VALUES('sets',21,'{"type":"step_finished","path":"/","position":8,"result":null,"at":1893456000000000}',X'F185ACCA26EB058787DEA56EAFA06896C59F8BB37E344128334DBF76C3282BF7');
INSERT INTO "entries" VALUES('sets',22,'{"type":"step_started","path":"/","position":9,"name":"tell","effect":"once","key":"bd82ed0afea7162bcf94137656c3013e","digest":"ca55433f4070231b6de93c266de056e3e6ce61736597996790a622a6ed65e074","input":{"what":"ed"},"at":1893456000000000}',X'8F804B580C555ADF768B58F1A8CB6858200A5BDC16A83B2D673565F81B0342D8');
INSERT INTO "entries" VALUES('sets',23,'{"type":"step_finished","path":"/","position":9,"result":null,"at":1893456000000000}',X'C7CE689146E22E0CEF3CA19DAD59BA7E1A8FDEB0F64B17315CAF7C0F1A15C410');
INSERT INTO "entries" VALUES('sets',24,'{"type":"machine_started","path":"/10","name":"each","digest":"3e44ce2c1fcf6fbc8629c65dd2b0a7ebf6db43775c874593906bfdbbaf28bfce","input":{"people":["ann","bob","cy","di","ed"]},"notes_digest":"22f112924a81aaa6a069e0bc5991701c9fed694d027018e4d07eeba3e0faaa0c","at":1893456000000000}',X'BC707149A856FFEBB56B8F0D461E12044EE1F5B0C87161157C90DACD3B3F1FC2');
INSERT INTO "entries" VALUES('sets',25,'{"type":"step_started","path":"/10","position":0,"name":"tell","effect":"once","key":"02bcc5464a6cda46fd253d3addfe7447","digest":"a3a6aedb02fc3f6f084f642375d28581a5bbb75f86e74093c4b3dfe51ee5a44d","input":{"what":"ann"},"at":1893456000000000}',X'D30EBFBDCDB29BDD1F8495AC1D35B8DA6E5B38DF19ABC85EAD6CDE10B0FB1DB5');
INSERT INTO "entries" VALUES('sets',26,'{"type":"step_finished","path":"/10","position":0,"result":null,"at":1893456000000000}',X'F8D1C317AF94D01B75E7433087A7BE9DF1F5B7E13E89024E609E3CE6CB14019D');
INSERT INTO "entries" VALUES('sets',27,'{"type":"step_started","path":"/10","position":1,"name":"tell","effect":"once","key":"a864e3a759b7c44facb154617784695f","digest":"dacbafe6542f40ca7f1558939c87a1d09f42171f13bceb48fa316fb827f71a3c","input":{"what":"bob"},"at":1893456000000000}',X'F4791073D849A2B2A77E9B95D192AE14D6FB7DAE112B69DA59C5AEE17C094CD9');
INSERT INTO "entries" VALUES('sets',28,'{"type":"step_finished","path":"/10","position":1,"result":null,"at":1893456000000000}',X'D270FA127C15AA4E58BE5C31F117274B29215DF608AD934DCF1E235D39711B61');
INSERT INTO "entries" VALUES('sets',29,'{"type":"step_started","path":"/10","position":2,"name":"tell","effect":"once","key":"11d9b8b25dda3960d2f1671d45aaa1ed","digest":"5c2db31693f31b10876f5e7bbc6bfbbb3f4b5464284824cf3627128baa7806f9","input":{"what":"cy"},"at":1893456000000000}',X'142CA117427CD97052BC92F36E44C246D09E605E6BFA2E8FB3804E2B30E8B679');
INSERT INTO "entries" VALUES('sets',30,'{"type":"step_finished","path":"/10","position":2,"result":null,"at":1893456000000000}',X'5AAEB0AF7A548BFE437252E036EEDE68BC487E30D055ADADDFDA1B333E9A4DD2');
INSERT INTO "entries" VALUES('sets',31,'{"type":"step_started","path":"/10","position":3,"name":"tell","effect":"once","key":"6e2da5ee4e3899af4e3ed30ac74dce06","digest":"9b4dd4e244fc8a7e70562afca209e8039a795cf1742682258f8022805d437969","input":{"what":"di"},"at":1893456000000000}',X'7B5174D2FB0F858AD95106362917EDDB0C395903DF54DA7FADD18119FDB481B0');
INSERT INTO "entries" VALUES('sets',32,'{"type":"step_finished","path":"/10","position":3,"result":null,"at":1893456000000000}',X'534ECD3C6EB621CE69B4E69B72FF1B5DBA483206518406ED6A01E77F3B0FDEEC');
INSERT INTO "entries" VALUES('sets',33,'{"type":"step_started","path":"/10","position":4,"name":"tell","effect":"once","key":"91f232efad74486243eab515599d5510","digest":"ca55433f4070231b6de93c266de056e3e6ce61736597996790a622a6ed65e074","input":{"what":"ed"},"at":1893456000000000}',X'3B8418F218202EBE7DB15C8794F1DFD6D0B9CE8052953A6A70B5767DD2D6A840');
INSERT INTO "entries" VALUES('sets',34,'{"type":"step_finished","path":"/10","position":4,"result":null,"at":1893456000000000}',X'8AAFC64CAD33F36024DF0AD2FF07FCDCC114D7E7B15C3396F20FCF707BF8760D');
INSERT INTO "entries" VALUES('sets',35,'{"type":"request_opened","path":"/10","position":5,"id":"r1","kind":"approval","subject":["ann","bob","cy","di","ed"],"digest":"aa54079a1efe7a321a8ccaa4b4400e3f1a573db0b1f3fff30ebb1ccd877a05db","notes_digest":"c95a51a913d745d72298fa95f47aae5b23065991c1b1e8876025d821df9a4734","at":1893456000000000}',X'AC6CE9F75EE2AAD30AC71975EA64AB0292044A2EC0EAC99511B6DAE21C56E796');
INSERT INTO "entries" VALUES('sets',36,'{"type":"transitioned","path":"/10","trigger":"wait","state":"waiting","at":1893456000000000}',X'ECC147421B97112CBB7274FE1EA7BABF508F0DC840BCE71C356367957748A9CC');
INSERT INTO "entries" VALUES('sets',37,'{"type":"transitioned","path":"/","trigger":"wait","state":"waiting","at":1893456000000000}',X'43B52FF843C12AE377BE3D23565A119C3F4F8668959BC803477D4C4EA92DCE85');
INSERT INTO "entries" VALUES('sets',38,'{"type":"run_parked","at":1893456000000000}',X'61FFF71E05A5EB8EB880AA2D1E6DEEE09DEFFE64E1D33CF714525453E2301FF5');
INSERT INTO "entries" VALUES('machine',1,'{"type":"run_created","workflow":"edits","target":{"kind":"python","name":"edits","file":"flow.py","module":"flow","root":"."},"cwd":".","input":{"data":[]},"digest":"8fe32e407a1038ee38753b70e5374b3a46d6ae9d5f16cd5b73c53abaca8f5ed0","nonce":"bc020a35b7f9cb1382e7b534c68e3c53","source":"63539245ae20f95455997a9dfbf14e9979cce2588238de636fd2d11bf9d2a2ca","user":"operator","notes_digest":"","at":1893456000000000}',X'8FC8F621FFCCF269EC3CEC40CDF973B300BF2EBF895A269D93322193BB37F48F');
INSERT INTO "entries" VALUES('machine',2,'{"type":"run_claimed","epoch":1,"pid":1,"source":"63539245ae20f95455997a9dfbf14e9979cce2588238de636fd2d11bf9d2a2ca","alone":true,"at":1893456000000000}',X'86B6917BA2D775CC7AAC4EC57062CAC3BDE61B6A5265132FAC6B5173F3CB6B2A');
INSERT INTO "entries" VALUES('machine',3,'{"type":"transitioned","path":"/","trigger":"start","state":"running","at":1893456000000000}',X'FC6C11612DF9A84CE3A5761ABDC469AF67881B67179712F0F8DCEF2346163B2B');
INSERT INTO "entries" VALUES('machine',4,'{"type":"state_entered","path":"/","position":0,"state":"asking","changes":[{"op":"put","at":[],"value":[]}],"at":1893456000000000}',X'F814861278A551C43AAB551D7BC203E3377D149DA4FE9A6C303877E767A80A57');
INSERT INTO "entries" VALUES('machine',5,'{"type":"state_entered","path":"/","position":1,"state":"asking","changes":[{"op":"put","at":[],"value":[{"name":"0","eMail":null,"tags":[]}]}],"trigger":"again","notes":[{"op":"put","at":[],"value":{"at":{"0":{"fields":{"tags":{"is":"set","of":[]}},"hidden":{"_source":"form"},"set":["name"]}}}}],"at":1893456000000000}',X'B6ACE4BC5BA4710B044BBA1AC3F23BAB111BCB877DA961E7D400A62F7A373C67');
INSERT INTO "entries" VALUES('machine',6,'{"type":"request_opened","path":"/","position":2,"id":"r1","kind":"approval","subject":[{"name":"0","eMail":null,"tags":[]}],"digest":"80501e664163055199cfaa9845483751f2f717625be2377a4bf0cb603c2a220c","notes_digest":"c251ff1aee2ef0c49442f1f84611444bb34ee1086b4302ba2f08b470d870060f","at":1893456000000000}',X'3BD28DF265472F9E861C4D81FBE799BCA5254E3C4B18934AB272DB775127AF5A');
INSERT INTO "entries" VALUES('machine',7,'{"type":"transitioned","path":"/","trigger":"wait","state":"waiting","at":1893456000000000}',X'02A6807147EC9BF7593B536A111378337B9A9AE2207E1379C63CF73C9BD21BAD');
INSERT INTO "entries" VALUES('machine',8,'{"type":"run_parked","at":1893456000000000}',X'F6383C5CBA8270C46669C67F016EC929804D3F604D0ADC20546011C541E1BD74');
INSERT INTO "entries" VALUES('models',15,'{"type":"request_answered","id":"r1","digest":"acf6ebf03cb281f600c0739c408ad6c734fbd501fb53dc5b0910d3989ecfad9f","verdict":"replied","by":"operator","user":"operator","value":{"name":"asked"},"at":1893456000000000}',X'3AB66CECB1AF80537EEB046C60C92ADA76E818C6EF013628BB5BE3FA9D09E358');
INSERT INTO "entries" VALUES('models',16,'{"type":"signal_sent","name":"row","value":{"code":"ab"},"by":"operator","at":1893456000000001}',X'FBA07149EE181E5F511944F48AA2AE758713FE35EE0AD6A7A9C9367303793AFB');
INSERT INTO "entries" VALUES('models',17,'{"type":"run_claimed","epoch":2,"pid":1,"source":"63539245ae20f95455997a9dfbf14e9979cce2588238de636fd2d11bf9d2a2ca","alone":true,"lifts":true,"at":1893456000000001}',X'3F554E57ED3D23E2C5408D400ED81DD3A3C72E085C28D3F0A41FAFB794D33DE9');
INSERT INTO "entries" VALUES('models',18,'{"type":"value_completed","path":"/","position":4,"value":{"name":"asked","eMail":null,"tags":[]},"notes":{"fields":{"tags":{"is":"set","of":[]}},"hidden":{"_source":"form"},"set":["name"]},"at":1893456000000001}',X'3214150BE1DECEF34D805110D64317AA43D5BF087C8B96C739D86CBDEDC672F2');
INSERT INTO "entries" VALUES('models',19,'{"type":"transitioned","path":"/","trigger":"wake","state":"running","at":1893456000000001}',X'9C333406B9D8D68ED7E71155885733A80CE5261CE562FB171F8A2F03FF0B3C77');
INSERT INTO "entries" VALUES('models',20,'{"type":"signal_awaited","path":"/","position":5,"name":"row","schema":{"$id":"urn:jalon:Row","properties":{"code":{"title":"Code","type":"string"}},"required":["code"],"title":"Row","type":"object"},"at":1893456000000001}',X'8E0115300B7A7F915FE8E690607758D87D7E52BBC4A0AB13993F2F407863AF0C');
INSERT INTO "entries" VALUES('models',21,'{"type":"signal_received","path":"/","position":5,"number":0,"at":1893456000000001}',X'62631DA131B142F5084E6F22981ECEEF745697308643319E9AD2BD0C1A68244C');
INSERT INTO "entries" VALUES('models',22,'{"type":"value_completed","path":"/","position":5,"value":{"code":"AB"},"at":1893456000000001}',X'EA07BFA0177A2859765EA47C6E948020A73E341C3625C046CBD7709791D40E94');
INSERT INTO "entries" VALUES('models',23,'{"type":"step_started","path":"/","position":6,"name":"tell","effect":"once","key":"6145590932d4ab90adb1b2d8ab0c5deb","digest":"b772357ad0e27905bd19cb159e73cae0ffc2ed7fb836795423870bb04a6a7222","input":{"what":["asked","AB"]},"at":1893456000000001}',X'9BEDA4DC84CC96F6B8C7267DF9AC530C2F18BEFEE2ACE7122B8175891EDAC8BB');
INSERT INTO "entries" VALUES('models',24,'{"type":"step_finished","path":"/","position":6,"result":null,"at":1893456000000001}',X'A5B9B93E367FCB43BA21F8ABC15C2DBE2052ADB8A740A12B9640974E2988AF7B');
INSERT INTO "entries" VALUES('models',25,'{"type":"machine_started","path":"/7","name":"child","digest":"9d6aaf6b3e68895dba5b34b8d8872e609655ed31e66eb1fe0ae91c68507b098e","input":{"change":{"name":"C"}},"notes_digest":"001716f3ff24d6a5557c4f5fd097486054a9812e08d07c69468563350a3734c8","at":1893456000000001}',X'9E5CE3A28BB3FBBFB093A1A689FDFE9332952233CB1F952625BCA6F959C81FFD');
INSERT INTO "entries" VALUES('models',26,'{"type":"step_started","path":"/7","position":0,"name":"tell","effect":"once","key":"b26af1330512661a48827ae8b0c8e137","digest":"267469a8c09c61e213fee52f2ddbd03b0b9486293c9725c32081f7885b820ded","input":{"what":["name"]},"at":1893456000000001}',X'91CF14AECE30A965A28D559F02895CB16D9B078D9F556FC9423252234E31DC0C');
INSERT INTO "entries" VALUES('models',27,'{"type":"step_finished","path":"/7","position":0,"result":null,"at":1893456000000001}',X'8C7CAE018E66B0BCAB8090F8E952B57EDB2CF4BDAF6B4C4367EA848864DC9C3F');
INSERT INTO "entries" VALUES('models',28,'{"type":"request_opened","path":"/7","position":1,"id":"r2","kind":"approval","subject":{"name":"C","eMail":null,"tags":[]},"digest":"d6cb61eb9b021d7f172648475d55efdbeedb6fc6f682d9c96dcda1fb52da6e94","notes_digest":"b2a1da74116621a071fba43df17b51afcd4272a8b3d26b248ccbc4b612cdf157","at":1893456000000001}',X'085D02C2F47E9BBED3B772354904CB176D018718470E89432ECF259270592AFC');
INSERT INTO "entries" VALUES('models',29,'{"type":"transitioned","path":"/7","trigger":"wait","state":"waiting","at":1893456000000001}',X'63BF8733191DB7F8F53D30DD836DBCF89D3A9EE86072E7EF6A63945C57319D8A');
INSERT INTO "entries" VALUES('models',30,'{"type":"transitioned","path":"/","trigger":"wait","state":"waiting","at":1893456000000001}',X'BAD49E8F756DB6AE1BFFECEEB02E700D456825215D0BE4091FFF57838538C948');
INSERT INTO "entries" VALUES('models',31,'{"type":"run_parked","at":1893456000000001}',X'05D60051D6A5A07862FE25E8EAF25D2CF4EBB32A89C47941EE07FE57CEC7B6FB');
CREATE TABLE expiries (bucket TEXT NOT NULL, until INTEGER NOT NULL, is_pause INTEGER NOT NULL);
CREATE TABLE inbox (number INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT NOT NULL, body TEXT NOT NULL);
CREATE TABLE lanes (id TEXT PRIMARY KEY, bucket TEXT NOT NULL, priority INTEGER NOT NULL,
        turn INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE limiter_clock (id INTEGER PRIMARY KEY, now INTEGER NOT NULL, skew INTEGER NOT NULL,
        counter INTEGER NOT NULL);
CREATE TABLE limiters (name TEXT PRIMARY KEY, concurrency INTEGER NOT NULL, rate INTEGER NOT NULL,
        period_us INTEGER NOT NULL, keyed_by TEXT NOT NULL, declared_at INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE plans (batch TEXT NOT NULL, number INTEGER NOT NULL, pass_id TEXT NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (batch, number));
CREATE TABLE pruned (seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL, body TEXT NOT NULL, hash BLOB NOT NULL);
CREATE TABLE requests (run_id TEXT NOT NULL, id TEXT NOT NULL, seq INTEGER NOT NULL, state TEXT NOT NULL,
        answer TEXT, subject TEXT, PRIMARY KEY (run_id, id));
INSERT INTO "requests" VALUES('models','r1',12,'answered','{"type":"request_answered","id":"r1","digest":"acf6ebf03cb281f600c0739c408ad6c734fbd501fb53dc5b0910d3989ecfad9f","verdict":"replied","by":"operator","user":"operator","value":{"name":"asked"},"at":1893456000000000}',NULL);
INSERT INTO "requests" VALUES('sets','r1',35,'open',NULL,' ann bob cy di ed  sets ');
INSERT INTO "requests" VALUES('machine','r1',6,'open',NULL,' name 0 email null tags  edits ');
INSERT INTO "requests" VALUES('models','r2',28,'open',NULL,' name c email null tags  models ');
CREATE TABLE run_texts (number INTEGER PRIMARY KEY, names TEXT NOT NULL, input TEXT NOT NULL,
        status TEXT NOT NULL DEFAULT '', error TEXT NOT NULL DEFAULT '', cause TEXT NOT NULL DEFAULT '');
INSERT INTO "run_texts" VALUES(1,' models ',' models 
 given name given email null tags order amount 2 change name null email null tags tries 1 ','','','');
INSERT INTO "run_texts" VALUES(2,' sets ',' sets 
 given q r s p ','','','');
INSERT INTO "run_texts" VALUES(3,' edits ',' machine 
 data ','','','');
CREATE TABLE runs (number INTEGER PRIMARY KEY, id TEXT NOT NULL, name TEXT, workflow TEXT NOT NULL,
        state TEXT NOT NULL, reason TEXT, error TEXT, final INTEGER NOT NULL, created_at INTEGER NOT NULL,
        updated_at INTEGER, wake_at INTEGER, seq INTEGER NOT NULL, head BLOB NOT NULL, owner TEXT,
        epoch INTEGER NOT NULL, key_id TEXT NOT NULL, batch TEXT, pass_of TEXT, result_seq INTEGER, served TEXT, version TEXT DEFAULT '', tags TEXT, status TEXT, last_chunk INTEGER NOT NULL DEFAULT 0, has_chunks INTEGER NOT NULL DEFAULT 0, priority INTEGER NOT NULL DEFAULT 0, starts_at INTEGER, debounce TEXT, cost REAL NOT NULL DEFAULT 0, has_cancel INTEGER NOT NULL DEFAULT 0);
INSERT INTO "runs" VALUES(1,'models',NULL,'models','waiting',NULL,NULL,0,1893456000000000,1893456000000001,NULL,31,X'05D60051D6A5A07862FE25E8EAF25D2CF4EBB32A89C47941EE07FE57CEC7B6FB',NULL,2,'',NULL,NULL,NULL,NULL,'',NULL,NULL,0,0,0,NULL,NULL,0.0,0);
INSERT INTO "runs" VALUES(2,'sets',NULL,'sets','waiting',NULL,NULL,0,1893456000000000,1893456000000000,NULL,38,X'61FFF71E05A5EB8EB880AA2D1E6DEEE09DEFFE64E1D33CF714525453E2301FF5',NULL,1,'',NULL,NULL,NULL,NULL,'',NULL,NULL,0,0,0,NULL,NULL,0.0,0);
INSERT INTO "runs" VALUES(3,'machine',NULL,'edits','waiting',NULL,NULL,0,1893456000000000,1893456000000000,NULL,8,X'F6383C5CBA8270C46669C67F016EC929804D3F604D0ADC20546011C541E1BD74',NULL,1,'',NULL,NULL,NULL,NULL,'',NULL,NULL,0,0,0,NULL,NULL,0.0,0);
CREATE TABLE served (workflow TEXT NOT NULL, version TEXT NOT NULL, number INTEGER NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (workflow, version)) WITHOUT ROWID;
CREATE TABLE signal_keys (run_id TEXT NOT NULL, key TEXT NOT NULL, PRIMARY KEY (run_id, key)) WITHOUT ROWID;
CREATE TABLE tags (run_id TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, number INTEGER NOT NULL,
        PRIMARY KEY (run_id, name)) WITHOUT ROWID;
CREATE TABLE tickets (run_id TEXT NOT NULL, place TEXT NOT NULL, lane TEXT NOT NULL, priority INTEGER NOT NULL,
        number INTEGER NOT NULL, state TEXT NOT NULL, owner TEXT, serial INTEGER NOT NULL, origin TEXT,
        check_at INTEGER, has_begun INTEGER NOT NULL, PRIMARY KEY (run_id, place)) WITHOUT ROWID;
CREATE TABLE tokens (key TEXT PRIMARY KEY, hash TEXT NOT NULL, body TEXT NOT NULL) WITHOUT ROWID;
CREATE UNIQUE INDEX pruned_by_run ON pruned (run_id);
CREATE TRIGGER entries_refuse_update BEFORE UPDATE ON entries WHEN 1 BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END;
CREATE TRIGGER entries_refuse_delete BEFORE DELETE ON entries WHEN NOT EXISTS (SELECT 1 FROM pruned WHERE run_id = OLD.run_id) BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END;
CREATE TRIGGER entries_refuse_replace BEFORE INSERT ON entries WHEN EXISTS (SELECT 1 FROM entries WHERE run_id = NEW.run_id AND seq = NEW.seq) OR EXISTS (SELECT 1 FROM entries WHERE rowid = NEW.rowid) BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END;
CREATE TRIGGER pruned_refuse_update BEFORE UPDATE ON pruned WHEN 1 BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END;
CREATE TRIGGER pruned_refuse_delete BEFORE DELETE ON pruned WHEN 1 BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END;
CREATE TRIGGER pruned_refuse_replace BEFORE INSERT ON pruned WHEN EXISTS (SELECT 1 FROM pruned WHERE run_id = NEW.run_id) OR EXISTS (SELECT 1 FROM pruned WHERE rowid = NEW.rowid) BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END;
CREATE UNIQUE INDEX runs_by_id ON runs (id);
CREATE INDEX runs_by_state ON runs (batch, state, wake_at);
CREATE INDEX runs_owned ON runs (batch) WHERE owner IS NOT NULL;
CREATE INDEX runs_passes ON runs (pass_of) WHERE pass_of IS NOT NULL;
CREATE INDEX requests_by_state ON requests (state, run_id);
CREATE INDEX plans_by_pass ON plans (pass_id);
CREATE INDEX runs_by_workflow ON runs (state, workflow, wake_at);
CREATE INDEX runs_streamed ON runs (has_chunks) WHERE has_chunks = 1;
CREATE INDEX tags_by_value ON tags (name, value, number);
CREATE INDEX runs_with_priority ON runs (state, wake_at) WHERE priority <> 0;
CREATE INDEX runs_debounced ON runs (debounce, starts_at) WHERE debounce IS NOT NULL;
CREATE INDEX expiries_by_time ON expiries (until);
CREATE INDEX expiries_by_bucket ON expiries (bucket, is_pause, until);
CREATE INDEX lanes_by_turn ON lanes (bucket, priority DESC, turn);
CREATE INDEX tickets_waiting ON tickets (lane, priority DESC, number) WHERE state = 'waiting';
CREATE INDEX tickets_by_owner ON tickets (state, owner) WHERE owner IS NOT NULL;
CREATE INDEX tickets_by_origin ON tickets (origin, state) WHERE origin IS NOT NULL;
CREATE INDEX tickets_to_check ON tickets (check_at) WHERE check_at IS NOT NULL;
DELETE FROM "sqlite_sequence";
COMMIT;
